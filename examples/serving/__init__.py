"""A small inference server. generate.py is the command around it.

`scheduler` decides what each step holds, `engine` runs the steps over a paged cache, `gpt2` and
`llama` are two kinds of `model`, and `checkpoint` loads one as its `config` describes it.
"""
