"""The names of a network's classes: ImageNet's labels, and validation of any others."""

from collections import Counter
from collections.abc import Sequence

from edgeexit.errors import EdgeExitError
from edgeexit.names import get_name_key, is_valid_name, normalize_name

_IMAGENET_NAMES = {
    "n02012849": "crane (bird)",
    "n03126707": "crane (machine)",
    "n02113186": "Cardigan Welsh corgi",
    "n03710721": "maillot (swimsuit)",
    "n02704792": "amphibian (vehicle)",
    "n01514668": "cock (rooster)",
    "n13133613": "ear (of corn)",
    "n03337140": "file (cabinet)",
    "n12620546": "hip (of a rose)",
    "n01608432": "kite (bird)",
    "n03793489": "mouse (computer)",
    "n03825788": "nipple (of a bottle)",
    "n03947888": "pirate (ship)",
    "n04037443": "racer (car)",
}
"""Where WordNet's first name is another class's too, or would mislead."""


def get_imagenet_labels(subset: str = "imagenet-1k") -> tuple[str, ...]:
    """Return each class's first name in WordNet, made distinct where two share it."""
    from timm.data import ImageNetInfo

    info = ImageNetInfo(subset)
    names = {
        synset: _IMAGENET_NAMES.get(synset) or info.label_name_to_description(synset).split(",")[0]
        for synset in info.label_names()
    }
    name_counts = Counter(map(get_name_key, names.values()))
    return tuple(
        n if name_counts[get_name_key(n)] == 1 else f"{n} ({synset})" for synset, n in names.items()
    )


def check_labels(labels: Sequence[str], class_count: int) -> tuple[str, ...]:
    """Return a distinct, normalized label for each class.

    Classes that share a name, as ImageNet's two cranes do, get their index: "crane (134)".
    """
    if len(labels) != class_count:
        raise EdgeExitError(
            f"There are {len(labels)} labels, and the network has {class_count} classes. "
            "Give --labels a file with one label a line, in the order of its outputs."
            + (" The first may be a background class." if len(labels) == class_count - 1 else "")
        )
    if invalid := next(
        (label for label in map(normalize_name, labels) if label and not is_valid_name(label)), None
    ):
        raise EdgeExitError(f"The label {invalid!r} holds an invisible character. Remove that.")
    name_counts = Counter(map(get_name_key, labels))
    if "" in name_counts or len(name_counts) == 1:
        cause = (
            "A label is empty"
            if "" in name_counts
            else f"{class_count} labels are '{get_name_key(labels[0])}'"
        )
        raise EdgeExitError(f"{cause}. Give --labels a file with a distinct name for each class.")
    names = [
        normalize_name(label)
        if name_counts[get_name_key(label)] == 1
        else f"{normalize_name(label)} ({index})"
        for index, label in enumerate(labels)
    ]
    return tuple(names) if len(name_counts) == class_count else check_labels(names, class_count)
