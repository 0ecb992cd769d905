"""From declared types to graphs: example inputs, export, model descriptions and the dataflow trace."""
