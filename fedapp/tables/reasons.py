"""Why a column is left out, and how to have it used. Only the key leaves a site."""

from typing import Literal

Reason = Literal["personal", "header", "counter", "long", "varied", "sentences"]
AS_A_CATEGORY = "If it has categories, name it in --categorical."
AS_EITHER = "If that is wrong, name it in --categorical or --numeric."
EXPLANATIONS = {
    "personal": ("it seems to name a person", AS_EITHER),
    "header": ("its header and its many values are an identifier's", AS_EITHER),
    "counter": ("it counts the rows", "If that is a predictor, name it in --numeric."),
    "long": ("its numbers all have the same great length, like an identifier", AS_EITHER),
    "varied": (
        "it is text that hardly repeats, and no known form of number or date",
        f"{AS_A_CATEGORY} If it has numbers among text, name it in --numeric.",
    ),
    "sentences": ("it is free text", AS_A_CATEGORY),
    "": ("it seems to be an identifier or free text", AS_EITHER),  # format 1 gave no reason
    "empty": ("it is empty", "Check the export, or --drop it."),
    "constant": (
        "it has one value in all rows, or all but a few",
        "Check the export, or --drop it.",
    ),
    "rare": (
        "each value has too few rows at a site to be named",
        "Group its values with --recode, or lower --min-count.",
    ),
    "noise": (
        "too few of its values stand clear of the noise",
        "Group them with --recode, or raise --dp-epsilon.",
    ),
}
