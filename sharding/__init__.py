"""How a model is spread over devices and hosts. It imports nothing else of ours."""
