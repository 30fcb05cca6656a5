"""Templates in the styles of real models, and sessions that use a tokenizer of transformers."""

from language_models import Script

from rushlight.llm.session import Session
from rushlight.llm.settings import Settings
from rushlight.llm.tokenizer import JsonTokenizer

# Parts, reasoning, tools and their calls. It searches, splits and trims the content.
AGENT = """
{%- macro text(content) %}
  {%- if content is string %}{{ content | trim }}
  {%- else %}{% for part in content %}{{ part.text if part.type == 'text' else '[picture]' }}{% endfor %}
  {%- endif %}
{%- endmacro %}
{%- if tools %}<turn>tools
{% for tool in tools %}{{ tool | tojson }}{{ tool.function.parameters }}{% endfor %}{{ eos_token }}
{%- endif %}
{%- for document in documents or [] %}{{ document | tojson(true, 2) }}{% endfor %}
{%- for m in messages %}
  {{- '<turn>' + m.role + (' ' ~ m.name if m.name is defined else '') + '\\n' }}
  {%- set content = text(m.content) %}
  {%- if m.role == 'assistant' and '</think>' in content %}
    {%- set content = content.split('</think>')[-1].lstrip('\\n') %}
  {%- endif %}
  {%- if m.reasoning_content is defined %}<think>{{ m.reasoning_content.strip() }}</think>{% endif %}
  {{- content.replace('\\r', '') }}
  {%- if 'tool_calls' in m %}
    {%- for call in m.tool_calls %}
      {{- '{}({})'.format(call.function.name, call.function.arguments | tojson(false, 2)) }}
      {%- for key, value in call.function.arguments | items %}{{ '%s=%s' % (key, value) }}{% endfor %}
    {%- endfor %}
  {%- endif %}
  {{- eos_token }}
{%- endfor %}
{%- if add_generation_prompt %}<turn>assistant{% endif %}
"""  # noqa: E501


def session_of(tokenizer, templates, special_tokens=None):
    settings = Settings(10_000, special_tokens=special_tokens or {"eos_token": "<end>"})
    if hasattr(tokenizer, "backend_tokenizer"):
        tokenizer = JsonTokenizer(tokenizer.backend_tokenizer.to_str().encode())
    named = {"default": templates} if isinstance(templates, str) else templates
    return Session(Script([], 10_000), tokenizer, settings.with_templates(named))


def expected_tokens(tokenizer, messages, **variables):
    variables.setdefault("add_generation_prompt", "continue_final_message" not in variables)
    return tokenizer.apply_chat_template(messages, **variables)["input_ids"]


def random_chat(draw, pieces):
    """Messages and variables in many forms, with texts made of `pieces` in every field."""

    def text():
        return "".join(draw.choices(pieces, k=draw.randrange(4)))

    def message():
        parts = [{"type": draw.choice(["text", "text", "image"]), "text": text()} for _ in "abc"]
        call = {"function": {"name": text(), "arguments": {text(): text(), "n": [1.5, None]}}}
        optional = {"name": text(), "tool_calls": [call]}
        optional[draw.choice(["reasoning", "thinking", "reasoning_content"])] = text()
        return {
            "role": draw.choice(["system", "user", "assistant", "tool"]),
            "content": draw.choice([text(), text(), parts, None]),
            **{k: draw.choice([v, None]) for k, v in optional.items() if draw.random() < 0.5},
        }

    tool = {"function": {"description": text(), "parameters": {text(): text()}}}
    variables = {"tools": [tool], "documents": [{"title": text(), "text": text()}]}
    messages = [message() for _ in range(draw.randint(1, 4))]
    return messages, {name: value for name, value in variables.items() if draw.random() < 0.5}
