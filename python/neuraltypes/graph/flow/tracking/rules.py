"""The table of what each operation does to the axes and the meaning of its tensors."""

from collections.abc import Iterable

from neuraltypes.graph.flow.tracking import elementwise, families, layers, layouts, reshapes
from neuraltypes.graph.flow.tracking.elementwise import keep
from neuraltypes.graph.flow.tracking.known_types import LogWeights
from neuraltypes.graph.flow.tracking.operations import Rule
from neuraltypes.types.elements import ElementType, LogitsType, LogprobsType, ProbsType


def _each(names: str | Iterable[str], rule: Rule) -> dict[str, Rule]:
    return dict.fromkeys(families.named(names) if isinstance(names, str) else names, rule)


RULES: dict[str, Rule] = {
    **_each(families.CONSTANTS | families.CONSTANTS_LIKE, layers.constant),
    **_each(families.RANGES, layers.counting),
    **_each(families.NOISE_LIKE, layers.same_axes),
    # Element by element
    **_each(families.CASTS, elementwise.cast),
    **_each(families.DUPLICATES | families.DROPOUTS, keep),
    **_each("copy", elementwise.copy),
    **_each(families.FUNCTIONS, elementwise.function),
    **_each(families.ARITHMETIC | families.COMPARISONS | families.CHOICES, elementwise.only_axes),
    **_each(families.SUMS, elementwise.shift),
    **_each(families.SCALINGS, elementwise.scale),
    **_each("rsub", elementwise.complement),
    **_each("rdiv reciprocal", elementwise.invert),
    **_each("pow", elementwise.function),
    **_each(families.CLAMPS, elementwise.clamp),
    **_each("masked_fill nan_to_num pad constant_pad_nd flip roll", elementwise.fill),
    **_each("where", elementwise.choose),
    **_each("setitem", elementwise.assign),
    **_each("softmax gumbel_softmax", elementwise.softmax(ProbsType())),
    **_each("log_softmax", elementwise.softmax(LogprobsType())),
    **_each("sigmoid expit", elementwise.sigmoid(ProbsType())),
    **_each("log_sigmoid", elementwise.sigmoid(LogprobsType())),
    **_each("log", elementwise.convert(ProbsType, LogWeights())),
    **_each("exp", elementwise.convert(LogprobsType, ProbsType())),
    **_each("logit", elementwise.convert(ProbsType, LogitsType())),
    # Layouts
    **_each("narrow chunk split split_with_sizes tensor_split", keep),
    **_each("transpose swapaxes swapdims", layouts.transpose),
    **_each("mT", layouts.transpose_matrices),
    **_each("T t", layouts.reverse),
    **_each("permute", layouts.permute),
    **_each("movedim moveaxis", layouts.move),
    **_each("squeeze", layouts.squeeze),
    **_each("unsqueeze", layouts.unsqueeze),
    **_each("getitem", layouts.index),
    **_each("select unbind", layouts.select),
    **_each("index_select gather take_along_dim", layouts.look_up),
    **_each("masked_select", layouts.pick),
    **_each(families.EXPANSIONS, layouts.expand),
    **_each("repeat tile", layouts.repeat),
    **_each("repeat_interleave", layouts.repeat_interleave),
    **_each("cat concat concatenate hstack vstack", layouts.concatenate),
    **_each("stack", layouts.stack),
    **_each("pad_sequence", layouts.pad_sequence),
    **_each(families.RESHAPES, reshapes.reshape),
    **_each("view_as_complex view_as_real", layouts.view_pairs),
    **_each("unfold", layouts.unfold),
    # Layers
    **_each(families.CELLS | {"linear", "bilinear", "embedding", "one_hot"}, layers.linear),
    **_each(families.CONVOLUTIONS, layers.convolve),
    **_each(families.FEATURE_NORMS | families.CHANNEL_NORMS | {"normalize"}, layers.norm),
    **_each(families.POOLS, layers.pool),
    **_each(families.RECURRENT, layers.recur),
    **_each(families.ATTENTION, layers.attend),
    **_each(families.PRODUCTS, layers.multiply),
    **_each("einsum", layers.einsum),
    **_each("cumsum cumprod tril triu glu bernoulli pixel_shuffle pixel_unshuffle diff", layers.same_axes),
    **_each("real imag conj angle", layers.same_axes),
    **_each("polar complex", elementwise.only_axes),
    **_each("cosine_similarity", layers.similarity),
    **_each("outer cdist", layers.all_pairs),
    **_each("scatter scatter_add index_add index_copy index_put index_fill masked_scatter", layers.same_axes),
    **_each("sort argsort topk", layers.sort),
    **_each("mean nanmean median max min amax amin", layers.reduce(keeps=(ElementType,))),
    **_each("sum nansum", layers.reduce(keeps=(LogitsType,))),
    **_each("prod logsumexp std var var_mean std_mean argmax argmin any all count_nonzero", layers.reduce()),
    **_each("norm linalg_norm linalg_vector_norm", layers.reduce(position=2)),
    **_each(families.CLASS_LOSSES, layers.class_loss),
    **_each(families.PAIR_LOSSES, layers.pair_loss),
}
"""The rule for each operation, by its name without underscores around it. Other operations give no type.

If a rule gives the wrong number of axes, they count as unknown.
"""
BUILT_IN = frozenset(RULES.values())
