"""What a back end runs: the ops, their recorder and the plan of their memory."""
