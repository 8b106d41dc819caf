"""The OpenAI Agents SDK's loop, with tools, against a local server.

    pip install openai-agents
    warploom serve --model ibm-granite/granite-4.0-350m
    python examples/agent.py [URL [MODEL]]
"""

import os
import sys

from agents import Agent, ModelSettings, OpenAIResponsesModel, Runner, function_tool, set_tracing_disabled
from openai import AsyncOpenAI

PRICES = {"AAPL": 231.5, "IBM": 187.25}


@function_tool
def get_stock_price(ticker: str) -> str:
    """Gets the current price of a stock.

    Args:
        ticker: The stock's symbol, such as MSFT.
    """
    print(f"  get_stock_price({ticker!r})")
    return f"{PRICES[ticker]} USD" if ticker in PRICES else "No such stock."


set_tracing_disabled(True)  # Or the SDK sends its traces to OpenAI.
url = sys.argv[1] if len(sys.argv) > 1 else "http://127.0.0.1:8000/v1"
client = AsyncOpenAI(base_url=url, api_key=os.environ.get("WARPLOOM_API_KEY", "none"))
agent = Agent(
    name="Broker",
    model=OpenAIResponsesModel(sys.argv[2] if len(sys.argv) > 2 else "ibm-granite/granite-4.0-350m", client),
    model_settings=ModelSettings(temperature=0, max_tokens=200),
    tools=[get_stock_price],
)

history = []
for question in ("What is the stock price of IBM?", "What is the stock price of AAPL?"):
    print(question)
    result = Runner.run_sync(agent, [*history, {"role": "user", "content": question}])
    print(result.final_output)
    history = result.to_input_list()
