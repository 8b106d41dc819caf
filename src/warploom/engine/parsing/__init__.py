"""How models write reasoning and tool calls: the formats, their streaming parsers, and their grammars."""
