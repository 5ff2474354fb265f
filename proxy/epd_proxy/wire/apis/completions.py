"""/v1/completions, which has no media."""

from typing import Any

from epd_proxy.wire.apis.base import OPENING_CHARACTERS, Api, batch_size, is_batch
from epd_proxy.wire.body import Json
from epd_proxy.wire.prefix import MAX_PARTS, TokenIds
from epd_proxy.wire.sanitise import Scan

DEFAULT_LIMIT = 16


class Completions(Api):
    path = "/v1/completions"
    asks_for_usage = truncates = True

    def scan(self, scan: Scan) -> None:
        tree = scan.body.tree
        if isinstance(embeds := tree.get("prompt_embeds"), list):
            for index in range(len(embeds)):
                scan.prompt_embeds(embeds, index, f"prompt_embeds[{index}]")
        elif embeds is not None:
            scan.prompt_embeds(tree, "prompt_embeds", "prompt_embeds")

    def opening(self, tree: Json) -> list[Any]:
        prompt = tree.get("prompt") or tree.get("prompt_embeds")
        return [prompt[:OPENING_CHARACTERS]] if isinstance(prompt, str | list) else []

    def prompt(self, tree: Json) -> list[Any]:
        return plain_prompts(tree.get("prompt"))

    def output_limit(self, tree: Json) -> int | None:
        limit = super().output_limit({"max_tokens": DEFAULT_LIMIT, **tree})
        return limit and limit * max(
            _count(tree.get("prompt")) + _count(tree.get("prompt_embeds")), 1
        )

    def can_hand_off(self, tree: Json) -> bool:
        prompts = _count(tree.get("prompt")) + _count(tree.get("prompt_embeds"))
        return prompts == 1 and super().can_hand_off(tree)


def plain_prompts(prompt: object) -> list[Any]:
    """The `Prefix` parts of a prompt that is text, token ids, or a batch of either."""
    batch: Any = prompt if is_batch(prompt) else [prompt]
    return [TokenIds(each) if isinstance(each, list) else each for each in batch[:MAX_PARTS]]


def _count(prompt: object) -> int:
    return batch_size(prompt) if prompt else 0


APIS = [Completions()]
