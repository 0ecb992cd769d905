"""Every use of the internals of Dynamo, the tracer behind `torch.compile` and strict export.

Importing this package does not import Dynamo, which takes a second. `variables` does, and is imported
only while Dynamo is tracing.
"""
