"""Chat templates of the usual kinds, and tiny models that have one."""

import random

import torch
import transformers
from tokenizers import Tokenizer, processors

from tests.text.corpora import END, some_text, tokenizer_of

_CALLS = "{% for call in m.tool_calls or () %}<call>{{ call.function | tojson }}</call>{% endfor %}"
_TOOLS = "{% if tools %}tools: {{ tools | tojson }}{% endif %}"

TEMPLATES = {
    "chatml": _TOOLS
    + "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
    + _CALLS
    + "<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}",
    # It trims, and a call takes the place of the words and has an end of its own.
    "llama": "{{ bos_token }}{% for m in messages %}<|head|>{{ m.role }}<|body|>\n\n{% if m.tool_calls %}"
    + _CALLS
    + "<|eom_id|>{% else %}{{ m.content | trim }}<|eot_id|>{% endif %}{% endfor %}"
    + "{% if add_generation_prompt %}<|head|>assistant<|body|>\n\n{% endif %}",
    # The system's words lead the first turn, and the assistant has another name.
    "gemma": "{{ bos_token }}{% for m in messages if m.role != 'system' %}"
    + "{% if m.role == 'tool' %}{{ raise_exception('No tools.') }}{% endif %}"
    + "<start_of_turn>{{ 'model' if m.role == 'assistant' else 'user' }}\n"
    + "{% if loop.first and messages[0].role == 'system' %}{{ messages[0].content }}\n\n{% endif %}"
    + "{{ m.content | trim }}<end_of_turn>\n{% endfor %}"
    + "{% if add_generation_prompt %}<start_of_turn>model\n{% endif %}",
    # The system's words move to the user's last turn, and nothing prompts.
    "mistral": "{{ bos_token }}{% set last = messages | selectattr('role', 'eq', 'user') | list | last %}"
    + "{% for m in messages %}{% if m.role == 'user' %}[INST]"
    + "{% if m is sameas last and messages[0].role == 'system' %}{{ messages[0].content }}\n\n{% endif %}"
    + "{{ m.content }}[/INST]{% elif m.role == 'tool' %}[RESULT]{{ m.content }}[/RESULT]"
    + "{% elif m.role == 'assistant' %}{{ m.content }}"
    + _CALLS
    + "{{ eos_token }}{% endif %}{% endfor %}",
    # The last turn always has thoughts, and the earlier ones never.
    "qwen3": "{% for m in messages %}<|im_start|>{{ m.role }}\n{% set words = m.content.split('</think>') %}"
    + "{% if m.role == 'assistant' and loop.last %}{{ words[0] if words[1:] else '<think>' }}</think>{% endif %}"
    + "{{ words[-1] }}"
    + _CALLS
    + "<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}",
}
CLOSERS = {
    "chatml": "<|im_end|>",
    "llama": "<|eot_id|>",
    "gemma": "<end_of_turn>",
    "mistral": END,
    "qwen3": "<|im_end|>",
}

_SPECIAL = (
    "<s> <|im_start|> <|im_end|> <|head|> <|body|> <|eot_id|> <|eom_id|> <start_of_turn> <end_of_turn> [INST] [/INST]"
)
_SHAPE = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}


def chat_tokenizer(template=TEMPLATES["chatml"]):
    backend = Tokenizer.from_str(tokenizer_of("bytes").to_str())
    backend.add_special_tokens(_SPECIAL.split())
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 320)])
    special = {"bos_token": "<s>", "eos_token": END, "pad_token": "[INST]", "model_max_length": 200}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=template, **special)


def publish_chat_model(folder, seed=0):
    """In bf16, with settings for generating that lack the end of a turn."""
    torch.manual_seed(seed)
    config = transformers.LlamaConfig(**_SHAPE, vocab_size=336, bos_token_id=320, eos_token_id=0, initializer_range=0.2)
    model = transformers.LlamaForCausalLM(config).to(torch.bfloat16)
    model.generation_config.update(do_sample=True, top_p=0.7)
    model.save_pretrained(folder)
    chat_tokenizer().save_pretrained(folder)
    return folder


def said(role, content, **more):
    return {"role": role, "content": content, **more}


def some_conversations(count=40, seed=0):
    """Each last answer is `kato`."""
    rng = random.Random(seed)

    def messages():
        earlier = [said(role, some_text(rng, rng.randint(1, 3))) for role in rng.randint(0, 1) * ["user", "assistant"]]
        return [*earlier, said("user", some_text(rng, rng.randint(2, 5))), said("assistant", "kato")]

    return [{"id": f"chat {number}", "messages": messages()} for number in range(count)]
