"""Class names that tell left from right, whose labels a horizontal flip would falsify."""

import re

from darknet_py.base.errors import log
from darknet_py.models.names import Names, normalize_class_name
from darknet_py.network.training_config import TrainingPlan

LEFT_RIGHT_PAIRS = (
    ("left", "right"),
    ("link", "recht"),  # German and Dutch, with any suffix
    ("gauche", "droite"),
    ("gauche", "droit"),
    ("izquierd", "derech"),
    ("esquerd", "direit"),
    ("sinistr", "destr"),
    ("лев", "прав"),
    ("左", "右"),
    ("왼", "오른"),
    ("좌", "우"),
)

# These match without an opposite name. A false positive, such as "right of way", costs little.
LEFT_RIGHT_WORDS = {"left", "right", "links", "rechts", "gauche", "droite", "izquierda", "derecha"}


def warn_left_right_flip(plan: TrainingPlan, names: Names | None) -> None:
    if plan.augmentation.flip and (name := find_left_right_name(names or ())):
        log.warning(
            "the class %s depends on left and right, but half of the images will be flipped\n"
            "hint: set flip=0",
            name,
        )


def find_left_right_name(names: Names) -> str | None:
    """Return a name with a word for left or right, or whose left-right opposite is in `names`."""
    normalized_names = {normalize_class_name(name) for name in names}
    word_lists = [_split_words(name) for name in names]
    for name, words in zip(names, word_lists, strict=True):
        normalized = normalize_class_name(name)
        has_opposite = any(
            left in normalized and normalized.replace(left, right) in normalized_names
            for left, right in LEFT_RIGHT_PAIRS
        )
        has_opposite_initial = (
            len(words) > 1
            and "l" in words
            and ["r" if word == "l" else word for word in words] in word_lists
        )
        if has_opposite or has_opposite_initial or LEFT_RIGHT_WORDS.intersection(words):
            return name
    return None


def _split_words(name: str) -> list[str]:
    return re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold())
