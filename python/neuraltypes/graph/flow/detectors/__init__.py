"""The rules that judge a forward pass, one to a file. `docs/rules.md` explains each."""
