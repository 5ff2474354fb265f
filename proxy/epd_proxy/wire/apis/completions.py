"""/v1/completions, which has no media."""

from typing import Any

from epd_proxy.wire.apis.base import OPENING_CHARACTERS, Api
from epd_proxy.wire.body import Json
from epd_proxy.wire.sanitise import Scan


class Completions(Api):
    path = "/v1/completions"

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

    def can_hand_off(self, tree: Json) -> bool:
        prompts = _count(tree.get("prompt")) + _count(tree.get("prompt_embeds"))
        return prompts == 1 and super().can_hand_off(tree)


def _count(prompt: object) -> int:
    is_batch = isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)
    return len(prompt) if is_batch and isinstance(prompt, list) else int(bool(prompt))


APIS = [Completions()]
