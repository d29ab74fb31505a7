"""What transformers makes of a folder of chat templates. The heavy suite runs it.

    python test/oracles/chat_templates.py TEMPLATES TOKENIZER OUTPUT < conversations.json

For each template, it saves a tokenizer in OUTPUT: TOKENIZER, with the control tokens that the template spells. It
prints the ids and the text of each conversation, or null where transformers cannot render it.
"""

import json
import re
import sys
from pathlib import Path

from transformers import PreTrainedTokenizerFast

CONTROL = re.compile(r"<[|｜][\w▁:/.-]+[|｜]?>|<\w+\|>|</?(?:s|\w+_of_\w+|seed:\w+|SPECIAL_\d+)>|\[/?[A-Z_]{4,}\]|\]~!?b\[?|\[e~\[")
ROLES = [f"<|{role}|>" for role in ("system", "developer", "user", "assistant", "tool")]

templates, base, output = map(Path, sys.argv[1:])
conversations = json.load(sys.stdin)


def rendering(tokenizer, conversation):
    options = {"add_generation_prompt": conversation.get("addGenerationPrompt", False), **conversation.get("variables", {})}
    try:
        text = tokenizer.apply_chat_template(conversation["messages"], tokenize=False, **options)
    except Exception:
        return None
    return {"text": text, "ids": tokenizer.apply_chat_template(conversation["messages"], return_dict=False, **options)}


results = {}
for path in sorted(templates.glob("*.jinja")):
    tokenizer = PreTrainedTokenizerFast(tokenizer_file=str(base), bos_token="<s>", eos_token="</s>")
    tokenizer.chat_template = path.read_text(encoding="utf-8")
    tokenizer.add_tokens(sorted({*CONTROL.findall(tokenizer.chat_template), *ROLES}), special_tokens=True)
    tokenizer.save_pretrained(output / path.stem)
    results[path.stem] = [rendering(tokenizer, conversation) for conversation in conversations]
json.dump(results, sys.stdout)
