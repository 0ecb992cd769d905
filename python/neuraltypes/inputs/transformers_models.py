"""Inputs for a model of the transformers library, from its config and the names that its `forward` takes.

transformers is never imported here. Its configs say most of what is needed, but not in one way, so each
function offers the likely inputs in order and the caller keeps the first on which the model runs.
"""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from neuraltypes.inputs.filling import falling_lengths
from neuraltypes.running.roles import special_tokens
from neuraltypes.running.subject import Subject
from neuraltypes.signatures import signature_of

type Inputs = dict[str, Tensor]

_MAIN_INPUTS = ("input_ids", "pixel_values", "pixel_values_videos", "input_values", "input_features")
_BATCH, _TOKENS, _DECODED, _FRAMES, _SAMPLES = 3, 16, 10, 64, 4000
_IMAGE_SIDES = (64, 224)
"""Tried where the config fixes no size, as in a convolutional net."""


def has_config(subject: Subject) -> bool:
    """Tell whether `subject` is the `forward` of a transformers model, or of a wrapper around one."""
    config = getattr(subject.module, "config", None)
    return hasattr(config, "get_text_config") and not _taken_by(subject).isdisjoint(_MAIN_INPUTS)


def _taken_by(subject: Subject) -> set[str]:
    """An adapter library's wrapper may take only `*args` and `**kwargs`, and pass them on."""
    if base := getattr(subject.module, "get_base_model", None):
        return set(signature_of(base().forward).parameters)
    return set(subject.parameters)


def _sides(size: Any) -> tuple[int, ...]:
    return tuple(size) if isinstance(size, list | tuple) else (size, size)


@dataclass(frozen=True)
class ConfiguredInputs:
    """Makes the inputs of one model, on the CPU and in float32."""

    subject: Subject
    sizes: Mapping[str, int]
    seed: int

    def __post_init__(self) -> None:
        for name, size in self.sizes.items():
            if name not in ("B", "T", "U"):
                raise ValueError(
                    f"{self.subject.name} has no free size called {name!r}. Its free sizes are: B, T, U"
                )
            if not isinstance(size, int) or size < 1:
                raise ValueError(f"the size of {name} must be a whole number, 1 or more, not {size!r}")

    def candidates(self) -> Iterator[Inputs]:
        """Yield whole sets of inputs, the most complete first."""
        for encoded in self._encoder_inputs():
            decodes = "decoder_input_ids" in self._takes
            yield encoded | self._decoder_inputs() if decodes else encoded

    def _encoder_inputs(self) -> Iterator[Inputs]:
        media = [*self._images(), *self._sounds()]
        if "input_ids" not in self._takes:
            yield from media
            return
        for medium in media:
            for placeholders in self._placeholders(medium):
                yield medium | self._text(placeholders)
        yield self._text()
        # A head for multiple choice takes several texts a sample.
        yield {name: torch.stack([rows, rows.roll(1, 0)], dim=1) for name, rows in self._text().items()}
        yield from media

    # The config

    @cached_property
    def _takes(self) -> set[str]:
        return _taken_by(self.subject)

    @cached_property
    def _config(self) -> Any:
        return getattr(self.subject.module, "config", None)

    @cached_property
    def _configs(self) -> list[Any]:
        """The config and those inside it."""
        found = [self._config]
        for config in found:
            found += [part for part in vars(config).values() if hasattr(part, "get_text_config")]
        return found

    def _setting(self, *names: str, first: Any = None) -> Any:
        """Return the first of these settings that any config has, or `None`."""
        configs = [first, *self._configs]
        values = (getattr(config, name, None) for config in configs for name in names)
        return next((value for value in values if value is not None), None)

    @property
    def _vision_config(self) -> Any:
        return getattr(self._config, "vision_config", None)

    @property
    def _batch(self) -> int:
        return self.sizes.get("B", _BATCH)

    def _noise(self, *shape: int) -> Tensor:
        generator = torch.Generator().manual_seed(self.seed)
        return torch.randn(self._batch, *shape, generator=generator, device="cpu")

    def _repeated(self, row: Sequence[int]) -> Tensor:
        return torch.tensor([row] * self._batch, device="cpu")

    def _mask(self, steps: int, whole: int = 0) -> Tensor:
        """The first row has no padding, and no row has any in its first `whole` steps."""
        lengths = whole + falling_lengths(self._batch, steps - whole)
        return (torch.arange(steps, device="cpu") < lengths[:, None]).long()

    # Text

    def _text(self, placeholders: tuple[int, ...] = ()) -> Inputs:
        config = self._config.encoder if self._is_split else self._config.get_text_config()
        steps = self.sizes.get("T") or len(placeholders) + self._fitting(_TOKENS, config)
        mask = self._mask(steps, len(placeholders))
        ids = self._tokens(config, mask, self.seed)
        ids[:, 1 : 1 + len(placeholders)] = torch.tensor(placeholders, dtype=torch.long, device="cpu")
        inputs = {"input_ids": ids, "attention_mask": mask}
        if placeholders:
            # These mark the image's tokens, except in PaliGemma, where they mark what follows the prompt.
            is_image = ids == placeholders[0]
            is_answer = torch.arange(steps, device="cpu").expand_as(ids) > len(placeholders)
            kinds = is_answer if "paligemma" in self._config.model_type else is_image
            inputs |= {"token_type_ids": kinds.long(), "mm_token_type_ids": is_image.long()}
        if "bbox" in self._takes:
            corners = torch.arange(steps, device="cpu").expand(self._batch, steps)
            inputs["bbox"] = torch.stack([corners, corners, corners + 1, corners + 1], dim=-1)
        return {name: tensor for name, tensor in inputs.items() if name in self._takes}

    def _decoder_inputs(self) -> Inputs:
        config = self._config.get_text_config(decoder=True)
        mask = self._mask(self.sizes.get("U") or self._fitting(_DECODED, config))
        ids = self._tokens(config, mask, self.seed + 1)
        start = self._setting("decoder_start_token_id", first=config)
        if self._is_token(start, config):
            ids[:, 0] = start
        inputs = {"decoder_input_ids": ids, "decoder_attention_mask": mask}
        return {name: tensor for name, tensor in inputs.items() if name in self._takes}

    @property
    def _is_split(self) -> bool:
        """Whether the encoder and the decoder each have a config of their own."""
        return hasattr(getattr(self._config, "encoder", None), "get_text_config")

    def _fitting(self, steps: int, config: Any) -> int:
        """RoBERTa and its like keep two positions for themselves."""
        positions = self._setting("max_position_embeddings", "max_target_positions", first=config)
        return min(steps, positions - 2) if isinstance(positions, int) and positions > 4 else steps

    def _vocabulary(self, config: Any) -> int:
        return int(self._setting("vocab_size", first=config) or 256)  # One without any reads bytes.

    def _is_token(self, value: object, config: Any) -> bool:
        return isinstance(value, int) and 0 <= value < self._vocabulary(config)

    def _tokens(self, config: Any, mask: Tensor, seed: int) -> Tensor:
        """Ordinary tokens, then the end token that some heads pool at, then padding, as a tokenizer gives."""
        kinds = (ids for each in self._configs for ids in special_tokens([each]).values())
        special = {token for ids in kinds for token in ids}
        ordinary = [token for token in range(min(self._vocabulary(config), 1000)) if token not in special]
        choices = torch.tensor(ordinary or [0], device="cpu")
        generator = torch.Generator().manual_seed(seed)
        ids = choices[torch.randint(len(choices), mask.shape, generator=generator, device="cpu")]
        end, padding = (self._setting(name, first=config) for name in ("eos_token_id", "pad_token_id"))
        if self._is_token(end, config) and end != padding and mask.shape[1] > 1:
            ids.scatter_(1, mask.sum(1, keepdim=True) - 1, end)
        return ids.masked_fill(mask == 0, padding) if self._is_token(padding, config) else ids

    def _placeholders(self, medium: Inputs) -> Iterator[tuple[int, ...]]:
        """Yield the runs of tokens that may stand for an image in the text."""
        token = self._setting("image_token_id", "image_token_index")
        if token is None or "pixel_values" not in medium:
            yield ()
            return
        patch = self._setting("patch_size", first=self._vision_config)
        patches = math.prod(medium["pixel_values"].shape[-2:]) // math.prod(_sides(patch or 1))
        if "image_grid_thw" in medium:
            patches = len(medium["pixel_values"]) // self._batch
        stated = [self._setting(name) for name in ("mm_tokens_per_image", "num_query_tokens")]
        merged = patches // (self._setting("scale_factor", "spatial_merge_size") or 1) ** 2
        guesses = [*stated, merged, patches + 1, self._setting("image_seq_length")]
        for count in dict.fromkeys([self._tokens_per_image(medium), *guesses]):
            if count and count < self.sizes.get("T", math.inf):
                yield (token,) * count

    def _tokens_per_image(self, images: Inputs) -> int | None:
        """Ask the model how many tokens an image becomes."""
        model: Any = self.subject.module
        with suppress(Exception):  # It has no such method, or takes its images in another form.
            placed = {name: tensor.to(model.device) for name, tensor in images.items()}
            placed["pixel_values"] = placed["pixel_values"].to(model.dtype)
            features = model.get_image_features(**placed).pooler_output
            return int(sum(part.shape[:-1].numel() for part in features)) // self._batch
        return None

    # Images and sound

    def _images(self) -> Iterator[Inputs]:
        name = next((name for name in ("pixel_values", "pixel_values_videos") if name in self._takes), None)
        if name is None:
            return
        config = self._vision_config
        channels = self._setting("num_channels", "in_channels", "in_chans", first=config) or 3
        if "image_grid_thw" in self._takes:
            yield from self._patches(channels)
            return
        size = self._setting("image_size", "crop_size", first=config)
        frames = self._setting("num_frames", "frames_per_clip", first=config)
        if size and (resolutions := self._setting("image_grid_pinpoints")):
            # LLaVA-NeXT takes an overview of each image, and the tiles that cover it.
            smallest = min(resolutions, key=math.prod)
            tiles = 1 + math.prod(smallest) // math.prod(_sides(size))
            yield {name: self._noise(tiles, channels, *_sides(size)), "image_sizes": self._repeated(smallest)}
        # The axis of length 1 is for models that take several images a sample.
        leads = [(frames,)] if frames else [(), (1,)]
        for side, lead in itertools.product([size] if size else _IMAGE_SIDES, leads):
            images: Inputs = {name: self._noise(*lead, channels, *_sides(side))}
            yield images
            if "image_sizes" in self._takes:
                yield images | {"image_sizes": self._repeated(_sides(side))}

    def _patches(self, channels: int) -> Iterator[Inputs]:
        """Qwen2-VL and its like take the patches of all images in one list, and each image's grid."""
        config = self._vision_config
        side = 2 * (self._setting("spatial_merge_size", first=config) or 1)
        frames = self._setting("temporal_patch_size", first=config) or 1
        patch = _sides(self._setting("patch_size", first=config) or 1)
        for shape in (channels * frames * math.prod(patch),), (channels, *patch):
            patches = self._noise(side * side, *shape).flatten(0, 1)
            yield {"pixel_values": patches, "image_grid_thw": self._repeated((1, side, side))}

    def _sounds(self) -> Iterator[Inputs]:
        name = next((name for name in ("input_values", "input_features") if name in self._takes), None)
        if name is None:
            return
        names = "num_mel_bins", "input_feat_per_channel", "feature_projection_input_dim", "feature_size"
        bins, frames = self._setting(*names), self.sizes.get("T", _FRAMES)
        if bins and (positions := self._setting("max_source_positions")):  # Whisper takes exactly so many.
            yield {name: self._noise(bins, 2 * positions)}
        if bins and (length := self._setting("max_length", "spec_size")):
            yield {name: self._noise(length, bins)}
            yield {name: self._noise(1, length, bins)}
        if bins:
            yield self._masked(name, self._noise(frames, bins))
            yield {name: self._noise(bins, frames)}
        for samples in [self.sizes["T"]] if "T" in self.sizes else [_SAMPLES, 4 * _SAMPLES]:
            yield self._masked(name, self._noise(samples))
            yield {name: self._noise(self._setting("audio_channels") or 1, samples)}

    def _masked(self, name: str, sound: Tensor) -> Inputs:
        """A model that takes text too has its `attention_mask` for that."""
        if "attention_mask" not in self._takes or "input_ids" in self._takes:
            return {name: sound}
        mask = self._mask(sound.shape[1])
        return {name: sound * mask.reshape(*mask.shape, *[1] * (sound.ndim - 2)), "attention_mask": mask}
