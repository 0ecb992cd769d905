"""The bug zoo: small training programs with one bug each, and sound ones that look like them.

A language model wrote the programs and labelled them, so the labels are model-labelled. The kinds of bug are
those that public bug reports about PyTorch code show, but the mix is a choice, and no sample of real code.
`python -m benchmarks.zoo` prints what each tool finds.
"""
