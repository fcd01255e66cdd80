"""Make the embedded `general` model: ImageNet's 1,000 classes, from timm's weights.

apt-get install wordnet-base
python -m export.general imagenet-1perclass

DIRECTORY has a subdirectory of images per class, named like `217_English_springer`. They set only
the thresholds: no weight is trained, and no image is stored.
"""

from collections.abc import Iterator
from pathlib import Path

import click
from timm.data import ImageNetInfo

from edgeexit import embedded
from edgeexit.cascade.networks.labels import get_imagenet_labels
from edgeexit.export.adopt import Preprocessing, adopt

FIRST_STAGE = ("mobilenetv3_small_100.lamb_in1k", 128, 0.7)
NETWORK, SIZE = "mobilenetv3_large_100.ra_in1k", 160
CROP = 0.875
"""The centre crop that timm states for the network."""
GROUPS = {
    "animal": "00015388",
    "mammal": "01861778",
    "dog": "02084071",
    "cat": "02121808",
    "big cat": "02127808",
    "fox": "02118333",
    "wolf": "02114100",
    "bear": "02131653",
    "rodent": "02329401",
    "rabbit": "02323902",
    "hoofed animal": "02370806",
    "primate": "02469914",
    "bird": "01503061",
    "reptile": "01661091",
    "snake": "01726692",
    "amphibian": "01627424",
    "fish": "02512053",
    "insect": "02159955",
    "butterfly": "02274259",
    "spider": "01772222",
    "vehicle": "04524313",
    "car": "02958343",
    "truck": "04490091",
    "bicycle": "02834778",
    "boat": "04530566",
    "aircraft": "02686568",
    "clothing": "03051540",
    "furniture": "03405725",
    "musical instrument": "03800933",
    "fruit": "13134947",
    "vegetable": "07707451",
    "fungus": "12992868",
}
"""Each group's WordNet 3.0 synset. The group has every class below it."""
EXTRA_MEMBERS = {"vehicle": ("school bus", "minibus", "trolleybus", "bullet train")}
"""WordNet files these under public transport."""


def read_groups(nouns: Path) -> dict[str, list[str]]:
    lines = (line.partition(" |")[0].split() for line in nouns.read_text("ascii").splitlines())
    parents = {
        fields[0]: [fields[i + 1] for i, token in enumerate(fields) if token == "@"]
        for fields in lines
    }

    def iterate_hypernyms(synset: str) -> Iterator[str]:
        yield synset
        for parent in parents[synset]:
            yield from iterate_hypernyms(parent)

    synsets = (name.removeprefix("n") for name in ImageNetInfo().label_names())
    hypernyms = {
        label: set(iterate_hypernyms(s))
        for label, s in zip(get_imagenet_labels(), synsets, strict=True)
    }
    return {
        group: [
            label
            for label in hypernyms
            if synset in hypernyms[label] or label in EXTRA_MEMBERS.get(group, ())
        ]
        for group, synset in GROUPS.items()
    }


@click.command(help=__doc__)
@click.argument("directory", type=Path)
@click.option("--wordnet", type=Path, default="/usr/share/wordnet/data.noun")
@click.option("-o", "--output", type=Path, default=embedded.EMBEDDED_DIRECTORY / "general.edgeexit")
def main(directory: Path, wordnet: Path, output: Path) -> None:
    adopt(
        NETWORK,
        output,
        directory,
        preprocessing=Preprocessing(crop=CROP),
        size=SIZE,
        groups=read_groups(wordnet),
        passes=[FIRST_STAGE],
        keep_all=True,
        precision="int8",
    )


if __name__ == "__main__":
    main()
