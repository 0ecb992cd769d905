"""Export with the dynamic dimensions that the types declare."""

from neuraltypes.graph.exporting.onnx_file import export_onnx
from neuraltypes.graph.exporting.program import export

__all__ = ["export", "export_onnx"]
