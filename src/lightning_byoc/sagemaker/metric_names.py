"""Whether a metric with a well-known name is better when it is lower or when it is higher."""

import re
from typing import Literal

Mode = Literal["min", "max"]

# These come first, because "dice_loss" is a loss.
_LOWER = re.compile(
    r"loss(es)?|err(or)?s?|r?msl?e|mae|s?mape|mase|nll|perplexity|ppl|bp[bcd]|[wce]er|fid|kid|lpips|ece|brier"
    r"|b?ce|kld?|crps|hausdorff"
)
_HIGHER = re.compile(
    r"acc(uracy)?|(au|roc|pr)*(auc|roc|prc)|auprc?|fscore|fbeta|precision|recall|sensitivity|specificity"
    r"|m?iou|dice|jaccard|m?ap|ndcg|mrr|bleu|rouge(l|lsum)?|meteor|psnr|ssim|mcc|matthews|kappa|rewards?"
    r"|pearson|spearman"
)


def mode_by_name(name: str) -> Mode | None:
    text = re.sub(r"(?<=[a-z]{2})(?=[A-Z][a-z0-9])|(?<=[a-z]{3})(?=[A-Z])", "_", name).lower()
    words = re.findall(r"[a-z]+", text)
    if {"neg", "negative", "minus", "inv", "inverse", "gap"}.intersection(words):
        return None
    if any(map(_LOWER.fullmatch, words)):
        return "min"
    is_higher = any(map(_HIGHER.fullmatch, words)) or re.search(r"(?<![a-z])(f1|r2)(?![0-9])", text)
    return "max" if is_higher else None
