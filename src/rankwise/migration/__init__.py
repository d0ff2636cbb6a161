"""Reading a repo, to see which of its functions `rankwise.compat` can replace. Nothing here imports torch.

A "copy" is the repo's function or class, and a "drop-in" is ours. A swap is the change to one file: some of its
definitions are "going", and the others are "staying".
"""
