"""Writes test/fixtures/chat/jinja.json: what small templates give in transformers, or null where they fail.

    python test/oracles/jinja_cases.py
"""

import json
from pathlib import Path

from transformers.utils.chat_template_utils import render_jinja_template

VARIABLES = {
    "data": {"on": True, "off": False, "nothing": None, "items": [1, 2.5, "it's"], "in": {"tiny": 1e-7, "é": 'a"\n'}},
    "people": [{"name": "bo", "age": 30}, {"name": "Al", "age": 4, "pet": {"kind": "cat"}}, {"name": "Cy", "age": 30}],
    "text": " a🦙b, c\x85",
}

# Each line is an expression, to be printed.
EXPRESSIONS = {
    "values print as in Python": r"""
        true
        none
        {"a": [1]}
        [true, false, none, 1.0, 1e16, 1e-5, -0.0, 'a']
        [(), (1,), (1, 2), {}, []]
        ["it's", 'a"b', 'a"\'', "\n\t\\", "\x00\u00a0é"]
        data
        'a' ~ true ~ none ~ [none] ~ missing
        [data.keys(), {'a': 1}.items(), {'a': 1}.values()]
        [missing]
        'a' if false
        range(3) | list
    """,
    "keys need not be strings": r"""
        {1: "S", 64: "L"}[64]
        {1: "a", "1": "b"}
        {1: "a"}[1.0] ~ {1: "a"}[true] ~ {none: "b"}[none] ~ {(1, 2): "c"}[(1, 2)]
        [1 in {1: 2}, "1" in {1: 2}, none in data]
        {2: "a", 1: "b"} | dictsort
        {1: none, true: 2, none: 3} | tojson
        {1: "S"}.get(2, "M")
        [data.items is callable, data["items"], data.constructor, data["__proto__"]]
        {[1]: 2}
    """,
    "filters take none and what is undefined": r"""
        none | string
        missing | upper
        [none | upper, true | lower, 12 | trim, none | capitalize, none | replace('o', 0)]
        [missing | string, missing | trim, missing | length, missing | list, missing | join, missing | items | list]
        [none | default('d'), missing | default('d'), '' | default('d', true), none | int, none | float]
        none | selectattr('a') | list
        none | length
        missing | tojson
        missing.name
        none.name
        'a' + none
        'a' + missing
        'a' + 1
    """,
    "tojson is json.dumps": r"""
        data | tojson
        data | tojson(indent=2)
        data | tojson(ensure_ascii=true, sort_keys=true, separators=(',', ':'))
        [[], {}, 1.0, '<&>', '🦙\x7f\x01'] | tojson(indent=0)
        '🦙\x7f' | tojson(ensure_ascii=true)
    """,
    "operators": r"""
        [7 / 2, 4 / 2, -7 // 2, -7 % 3, 7.5 // 2, 2 ** 3, 2 ** -1, true + 1]
        ['ab' * 2, 2 * [0], [1] + [2], '-' * -1]
        [1 == 1.0, 1 == '1', none == false, [1, {'a': 2}] == [1, {'a': 2}], missing == none, 0 == false]
        [1 < 2 < 3, 3 > 2 > 2, (3 > 2) > 0, 'a' < 'B', [1, 2] < [1, 3]]
        [[] or 'a', {} and 'a', '' or none, 0.0 or 1, not [], not {}]
        'a' + 1 ~ 2
        [-1 | abs, -(1 + 2), +1, not 1 == 2, not 'a' in 'b']
        [1] in [[1]]
        'a' in none
        1 / 0
        'a' if false else 'b' if true else 'c'
    """,
    "strings": r"""
        [text | length, text[2], text[-2], text[1:4], text[::-1], text[99], text | list]
        [text.strip(), text | trim, text.lstrip(' a'), text.rstrip('c\x85'), '\ufeffa'.strip()]
        [text.split(), 'a,b,,c'.split(',', 2), 'a b  c'.rsplit(none, 1), ''.split(','), 'a\r\nb\n'.splitlines()]
        ['aXa'.replace('a', '$&', 1), 'ab'.replace('', '-'), 'a.b'.partition('.'), 'a'.rpartition('.')]
        [text.find('b'), text.count(' '), text.startswith(('x', ' ')), text.endswith('b', 0, 4), 'ab'.removeprefix('a')]
        ["they're ok".title(), "they're ok" | title, 'hELLO' | capitalize, 'straße'.upper(), ', '.join(['a', 'b'])]
        ['a\n\nb' | indent(2), 'a\nb' | indent('>', true), 'a' | center(4), '7'.zfill(3), 'one two three' | truncate(9, leeway=0)]
        ['{} {x!r} {:>4} {:.1f}'.format(none, 'a', 0.25, x='b'), '%s %03d %.2f%%' % (true, 7, 1), '%s' | format([1])]
        ['<a>' | e, ('<' | safe) + '<', ('<' | safe) ~ '<']
        'a' "b" '\q\u00e9\101'
        "a {%- b -%} }}"
    """,
    "collections": r"""
        people | map(attribute='name') | map('upper') | join(', ')
        people | map(attribute='pet.kind', default='-') | list
        people | selectattr('age', 'gt', 5) | rejectattr('name', 'in', ['Cy']) | list
        [[0, 1, none, ''] | select | list, [1, 'a'] | reject('string') | list]
        people | sort(attribute='age,name', reverse=true) | join(attribute='name')
        [people | sum(attribute='age'), people | max(attribute='age'), ['b', 'A', 'a'] | unique | list, [3, 1] | min]
        [[1, 2, 3] | batch(2, 0) | list, [1, 2] | reverse | list, [] | first, 'ab' | last, data | first, data | length]
        [[1, 2, 3][-2:], [1, 2, 3][::-2], [1][5], people.0.name, [1, 2].index(2)]
        [2.5 | round, 2.675 | round(2), 2.1 | round(0, 'ceil'), '3.9' | int, 'x' | int(7), '1e3' | float]
        'yes' if [] | select else 'no'
        dict(a=1, b=none)
        [].append(1)
    """,
    "tests": r"""
        ['a' is iterable, data is iterable, none is iterable, data is sequence, missing is iterable, 1 is iterable]
        [true is number, true is integer, 1.0 is float, 1 is true, none is none, missing is none, data is mapping]
        [6 is divisibleby 3, 6 is divisibleby(4), 1 is in [1], 1 is not eq 2, false is sameas false, -1 is odd]
        not missing is defined and data.nothing is defined
    """,
}

TEMPLATES = {
    "white space": [
        "  {% if true %}\n  a\n  {% endif %}\nb\n",
        "a  {%+ if true +%}\nb {#- c -#} d{% endif %}\n\n",
        "a \n {{- 1 -}} \n b {{ 2 }}\n {# c #}\nd",
        "a\r\nb\rc",
        "{% raw %}{{ a }}{% endraw %}",
        "{{ {'a': {'b': 1}} }}",
    ],
    "statements": [
        "{% set x = 0 %}{% for i in [1, 2] %}{{ x }}{% set x = i %}{% endfor %}{{ x }}",
        "{% set n = namespace(x=0) %}{% for i in [1, 2] %}{% set n.x = n.x + i %}{% endfor %}{{ n.x }}",
        "{% for i in range(5) %}{{ i }}{% if i == 1 %}{% continue %}{% elif i == 3 %}{% break %}{% endif %},{% endfor %}",
        "{% for c in 'abc' if c != 'b' %}{{ [loop.index, loop.last, loop.previtem, loop.cycle(1, 2)] }}{% endfor %}",
        "{% for x in missing %}a{% else %}b{% endfor %}",
        "{% for x in none %}{% endfor %}",
        "{% for k, (a, b) in {1: 'xy'}.items() %}{{ k }}{{ b }}{% endfor %}",
        "{% for age, group in people | groupby('age') %}{{ age }}:{{ group | length }} {% endfor %}",
        "{% set a, b = 1, 2 %}{% set c | upper %}x{{ b }}{% endset %}{{ c }}",
        "{% macro f(a, b=a) %}{{ [a, b] }}{% endmacro %}{{ f(1) }}{{ f(b=none, a=2) }}{{ f() }}",
        "{% macro f() %}{{ x }}{% endmacro %}{% for x in [1] %}{{ f() }}{% endfor %}",
        "{% macro f() %}{{ varargs }}{{ kwargs }}{% endmacro %}{{ f(1, a=2) }}",
        "{% macro f() %}<{{ caller(1) }}>{% endmacro %}{% call(x) f() %}{{ x }}{% endcall %}",
        "{% filter upper %}a{% endfilter %}{% generation %}b{% endgeneration %}",
        "{% set namespace = 'a' %}{% for i in [1] %}{{ namespace }}{% endfor %}",
        "{% with a = 1, b = 2 %}{{ a + b }}{% endwith %}{{ a }}",
        "{% set a = 1 %}{% with a = 2, b = (a, 3), c = a is eq 1 %}{{ [a, b, c] }}{% endwith %}",
        "{% with a = [1, 2] %}{{ a }}{% endwith %}{% with %}{% set a = 1 %}{% endwith %}{{ a }}",
        "{{ [tools, documents, add_generation_prompt] }}",
    ],
}


def rendering(template):
    try:
        return render_jinja_template([[{"role": "user", "content": ""}]], chat_template=template, **VARIABLES)[0][0]
    except Exception:
        return None


groups = {name: ["{{ %s }}" % line.strip() for line in lines.strip().split("\n")] for name, lines in EXPRESSIONS.items()}
groups = {name: {template: rendering(template) for template in each} for name, each in (groups | TEMPLATES).items()}
output = Path(__file__).parent.parent / "fixtures" / "chat" / "jinja.json"
output.write_text(json.dumps({"variables": VARIABLES, "groups": groups}, indent=2) + "\n")
