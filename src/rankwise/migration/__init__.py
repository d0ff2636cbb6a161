"""Reading a repo, to see which of its functions `rankwise.compat` can replace. Nothing here imports torch.

"Theirs" and "the copy" are the repo's function. "Ours" is the drop-in, as its function in `references/` describes it.
A swap is the change to one file: some of its definitions are "going", and the others are "staying".
"""
