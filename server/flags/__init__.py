"""The command line: Ascua's flags and variables, and what becomes of vLLM's and SGLang's."""
