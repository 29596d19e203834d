"""How each family of models writes its thinking and its tool calls."""
