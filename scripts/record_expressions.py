"""Records what transformers makes of the Jinja on which engines differ, for the tests to compare with.

Usage: record_expressions.py OUT.json
"""

import json
import sys
from pathlib import Path

from transformers.utils.chat_template_utils import render_jinja_template

VALUE = {
    "z": [1, 2.5, 1e-05, 1e22, True, None],
    "é": 'it\'s "<b>" \\ \n\t\x1f\x7f\xa0\u200b 世🌍',
    "a": {"quoted": "it's", "empty": {}, "none": []},
}
KINDS = "[none, missing, 1, 1.5, true, 'a', [], {}]"
TESTS = "iterable sequence mapping string number integer float boolean none defined".split()
SOURCES = [
    *(f"{{% for x in {KINDS} %}}{{{{ x is {test} }}}} {{% endfor %}}" for test in TESTS),
    "{{ tools is iterable }} {{ tools }} {{ missing }}.",
    "{{ value }}",
    "{{ value | string }}",
    "{{ value.z | string }} {{ none | string }} {{ true | string }} {{ 1e-7 }}",
    "{{ 'is ' ~ value.a }} {{ 'is ' ~ none ~ true }}",
    "{{ value.z | join(', ') }} {{ [value, value] | join(attribute='a') }}",
    "{{ value | tojson }}",
    "{{ value | tojson(ensure_ascii=True) }}",
    "{{ value | tojson(indent=2) }}",
    "{{ value | tojson(indent=0) }}",
    "{{ value | tojson(separators=(',', ':')) }}",
    "{{ value | tojson(sort_keys=True, indent='\t', separators=[' ,', '=']) }}",
    "{{ strftime_now('%Y-%m-%d %H:%M') | length }} {{ strftime_now('%%') }}",
    "a\rb\r\nc{% if true %}\rd{% endif %}\r\ne",
    "[{{ ' \x1fa\u2003 ' | trim }}] [{{ '\x1ca\x1c'.strip() }}] [{{ 'xax' | trim('x') }}]",
]


def render(source: str) -> str:
    rendered, _ = render_jinja_template([[{"role": "user", "content": "Q"}]], chat_template=source, value=VALUE)
    return str(rendered[0])


if __name__ == "__main__":
    recorded = {"value": VALUE, "rendered": {source: render(source) for source in SOURCES}}
    Path(sys.argv[1]).write_text(json.dumps(recorded, indent=1) + "\n")
