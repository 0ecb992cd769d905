"""Sizes for frames and their transcript, which CTC can align only if the frames are many more."""

import itertools
from collections.abc import Iterator

from neuraltypes.inputs.filling import holds_floats
from neuraltypes.inputs.free_sizes import FreeSizes, Sizes, key_of_axis
from neuraltypes.running.roles import LENGTHS, meaning_of, role_of
from neuraltypes.types.axes import AxisKind
from neuraltypes.types.elements import AudioSignal, MaskType

_LABELS = 5
_FRAMES_PER_LABEL = 16
"""Enough for a blank between any two labels, after the usual subsampling of up to 8."""
_SAMPLES_PER_FRAME = 160


def alignable_sizes(free: FreeSizes, given: Sizes, sizes: Sizes) -> Iterator[Sizes]:
    """Yield corrections to `sizes`, best first, if there are labels and frames with lengths of their own."""
    meanings = {blank: meaning_of(blank.leaf.type, blank.name) for blank in free.outline.blanks}
    if sum(isinstance(meaning, LENGTHS) for meaning in meanings.values()) < 2:
        return
    count = next(count for count in itertools.count(_LABELS) if count not in sizes.values())
    labels: Sizes = {}
    frames: Sizes = {}
    for blank, meaning in meanings.items():
        for at, (dim, key) in enumerate(zip(blank.dims, free.keys[blank], strict=True)):
            if key is None or role_of(dim) is not AxisKind.Time or isinstance(meaning, MaskType):
                continue
            if holds_floats(blank):
                unit = _SAMPLES_PER_FRAME if isinstance(meaning, AudioSignal) else 1
                frames[key] = max(sizes[key], count * _FRAMES_PER_LABEL * unit)
            elif key not in given:
                labels[key if dim.name else key_of_axis(blank, at)] = count
    labels = {key: count for key in labels if key not in frames and key not in given}
    if labels and frames:
        yield labels | {key: size for key, size in frames.items() if key not in given}
        yield labels
