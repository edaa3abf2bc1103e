"""What the user says in each conversation, and what the tools answer."""

import json

from .servers import Json

SYSTEM = "You help travellers. Call a tool for any weather or price. Keep your answers short."


def tool(name: str, description: str) -> Json:
    parameters = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}


TOOLS = [tool("get_weather", "The weather in a city now"), tool("get_hotel_price", "A night's price in a city")]
SCENES = [
    ["What is the weather in Oslo?", "Do I need a coat?", "What does a hotel cost there?", "And for three nights?"],
    ["What does a hotel cost in Lima?", "Is that under 100 euros?", "How is the weather there?", "Is that warm?"],
    ["Is it raining in Kyoto?", "Say that in French.", "What is the weather in Osaka?", "Which is warmer?"],
    ["What does a night in Zürich cost?", "What does one in Graz cost?", "Which is cheaper?", "By how much?"],
    ["What is the weather in São Paulo?", "What is that in Fahrenheit?", "What does a hotel cost there?", "Thanks!"],
]


def result(name: str, arguments: str) -> str:
    """A tool's result: made up, but the same for the same call."""
    number = sum(json.dumps(json.loads(arguments), sort_keys=True).encode())
    if name == "get_weather":
        return json.dumps({"celsius": number % 30, "sky": ["clear", "cloudy", "rain"][number % 3]})
    return json.dumps({"euros": 60 + number % 120})
