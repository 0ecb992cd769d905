"""The names that NeMo and neuraltypes share, so that one scenario can run on either."""

from types import SimpleNamespace


def load(library):
    """Import "nemo", in whatever state this process has it, or "neuraltypes"."""
    if library == "neuraltypes":
        import neuraltypes

        return neuraltypes
    from nemo.core import classes, neural_types

    return SimpleNamespace(**vars(classes) | vars(neural_types))


def run_on(library, scenario, *args):
    return scenario(load(library), *args)


def outcome(function, /, *args, **kwargs):
    """Give "passes", or the name of the exception that the call raises."""
    try:
        function(*args, **kwargs)
    except Exception as error:  # noqa: BLE001
        return type(error).__name__
    return "passes"


def typed(nt, inputs=None, outputs=None, body=lambda x: x + 0):
    """A module with these dicts of ports, whose `forward` gives `body(x)`."""

    class Typed(nt.NeuralModule):
        input_types = property(lambda self: inputs)
        output_types = property(lambda self: outputs)

        @nt.typecheck()
        def forward(self, x=None):
            return body(x)

    return Typed()


def tagged(tensor, neural_type):
    tensor.neural_type = neural_type
    return tensor
