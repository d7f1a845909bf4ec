"""How each family writes tool calls: in a prompt, in a reply, and as a grammar."""
