"""What an R9700 could do at best, from the real launch lists and the machine code. No card is needed."""
