"""Code in the few colours of the style sheet."""

from pygments.lexers import get_lexer_by_name
from pygments.token import Comment, Keyword, Number, Operator, String, is_token_subtype

_CLASSES = {
    Comment.Preproc: "keyword",
    Comment: "comment",
    String: "string",
    Keyword: "keyword",
    Operator.Word: "keyword",
    Number: "number",
}


def tokens(code: str, language: str) -> list[tuple[str | None, str]]:
    """Each piece of the code, with its class in the style sheet."""
    found = get_lexer_by_name(language, stripnl=False).get_tokens(code)
    return [
        (next((name for kind, name in _CLASSES.items() if is_token_subtype(token, kind)), None), text)
        for token, text in found
    ]
