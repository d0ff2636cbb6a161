"""What a function does, worked out from its syntax tree. None of its code is run.

Parameters are symbols, and a loop over one is read once. Each way through the function's conditions is a `Path`: what
it returns, what it changes, and which calls it makes that have an effect. Different spellings of one thing get one
term, so two functions do the same if their paths are equal.
"""
