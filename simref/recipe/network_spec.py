"""The architecture of a recipe's networks, as its manifest records it."""

from typing import Literal

import msgspec


class UNetSpec(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    widths: tuple[int, ...]  # the channel count at strides 2, 4, 8 and so on
    extra_blocks: tuple[int, ...]  # the residual blocks after the first, at strides 4, 8 and so on


class NetworkSpec(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    generator: UNetSpec
    segmenter: UNetSpec
    backbone: Literal["resnet18"]
    embedding_dimensions: int  # of PatchCore's bank
    fusion: Literal["pixel", "multiscale"]
    window_sizes: tuple[int, ...] = ()  # of the multiscale fusion: odd numbers of 8 px blocks


# A format-1 manifest has no `networks` field, and all such recipes have this architecture.
FORMAT_1_NETWORKS = NetworkSpec(
    # The stride-32 stage has a receptive field of about 400 px, enough to restore a missing contact.
    generator=UNetSpec((16, 32, 48, 64, 96), (0, 0, 1, 1)),
    segmenter=UNetSpec((16, 32, 48, 64), (1, 0, 0)),
    backbone="resnet18",
    embedding_dimensions=32,
    fusion="pixel",
)
# The largest window reaches 48 px from its centre, which is the context that a tile has at a seam.
DEFAULT_NETWORKS = msgspec.structs.replace(FORMAT_1_NETWORKS, fusion="multiscale", window_sizes=(1, 3, 7, 13))
