"""`reasoning_model.py FROM TO` copies the tiny Qwen3-VL, with markers for reasoning and tools.

Like those of real reasoning models, its template opens the reasoning for the model, and rewrites an
assistant's message. The model never closes it, unless `thinking_token_budget` makes it.
"""

import shutil
import sys
from pathlib import Path

from tokenizers import AddedToken, Tokenizer

TEMPLATE = r"""
{%- if tools %}{{ '<|im_start|>tools\n' + tools | map(attribute='function.name') | join + '\n' }}
  {{- tools | map(attribute='function.parameters.required') | list | string + '<|im_end|>\n' }}
{%- endif %}
{%- for m in messages %}{{ '<|im_start|>' + m.role + '\n' }}
  {%- if m.role == 'assistant' and loop.last %}
    {{- '<think>\n' + (m.reasoning or '') | trim + '\n</think>' }}
  {%- endif %}
  {%- if m.content is string %}{{ m.content }}{% else %}
    {%- for c in m.content or [] %}
      {%- if c.type == 'image' %}<|vision_start|><|image_pad|><|vision_end|>
      {%- else %}{{ c.text }}{% endif %}
    {%- endfor %}
  {%- endif %}
  {%- for call in m.tool_calls or [] %}
    {{- '<tool_call>' + call.function.name + call.function.arguments | tojson + '</tool_call>' }}
  {%- endfor %}{{ '<|im_end|>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\n<think>\n' }}{% endif %}
"""


def main(source, folder):
    shutil.copytree(source, folder, dirs_exist_ok=True)
    tokenizer = Tokenizer.from_file(file := f"{folder}/tokenizer.json")
    names = ("<think>", "</think>", "<tool_call>", "</tool_call>")
    tokenizer.add_tokens([AddedToken(name, normalized=False) for name in names])
    tokenizer.save(file)
    Path(folder, "chat_template.jinja").write_text(TEMPLATE.strip())


if __name__ == "__main__":
    main(*sys.argv[1:])
