"""`%load_ext neuraltypes`: checks the definitions in the cells that run from then on."""

from typing import Any

from neuraltypes.instrumenting.rewriting import Options, Rewriter


def load_ipython_extension(shell: Any) -> None:
    """IPython calls this for `%load_ext neuraltypes`."""

    def neuraltypes(line: str) -> None:
        """`%neuraltypes [plain] [variables]` sets the options for the cells that run from now on."""
        words = line.replace(",", " ").split()
        if unknown := [word for word in words if word not in Options._fields]:
            raise ValueError(f"%neuraltypes takes 'plain' and 'variables', not {unknown[0]!r}")
        unload_ipython_extension(shell)
        shell.ast_transformers.append(Rewriter(Options(**dict.fromkeys(words, True))))

    shell.register_magic_function(neuraltypes)
    neuraltypes("")


def unload_ipython_extension(shell: Any) -> None:
    """IPython calls this for `%unload_ext neuraltypes`."""
    shell.ast_transformers[:] = [each for each in shell.ast_transformers if not isinstance(each, Rewriter)]
