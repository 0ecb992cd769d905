"""The NeMo integration. Importing this package does not import NeMo, since `patch_nemo` has to run first."""

from typing import TYPE_CHECKING

from neuraltypes.integrations.nemo.patching import patch_nemo

if TYPE_CHECKING:
    from neuraltypes.integrations.nemo.connector import SaveRestoreConnector
else:

    def __getattr__(name: str) -> object:
        if name != "SaveRestoreConnector":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from neuraltypes.integrations.nemo.connector import SaveRestoreConnector

        return SaveRestoreConnector


__all__ = ["SaveRestoreConnector", "patch_nemo"]
