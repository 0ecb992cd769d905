"""From declared types to graphs: the dataflow trace, export and model descriptions."""
