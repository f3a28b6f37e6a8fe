"""The one owner of chat formatting: ChatML as ids, and as the template that gives `transformers` the same ids."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from tokenloom.storage.arrays import Ids, Ragged, bounds_of
from tokenloom.tasks.data.vocabulary import NO_CONTROL, Vocabulary

TEMPLATE = (
    "{{ bos_token }}"
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\\n' }}"
    "{% if message['role'] == 'assistant' %}"
    "{% generation %}{{ message['content'] + '<|im_end|>' }}{% endgeneration %}"
    "{% else %}{{ message['content'] + '<|im_end|>' }}{% endif %}"
    "{{ '\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
_ANSWER_HEADER = "assistant\n"


@dataclass(frozen=True)
class Turn:
    role: str
    content: str


Conversation = tuple[Turn, ...]


def encode_conversations(
    vocabulary: Vocabulary, conversations: Sequence[Conversation]
) -> tuple[Ragged, NDArray[np.bool_]]:
    """Each conversation's ids, and for each id whether it is supervised: an answer's words or its end of turn.

    An answer is encoded apart from its header, as it is sampled. `transformers` encodes them as one text, and so
    gives other ids where the answer opens with whitespace that merges with the header's newline.
    """
    controls = vocabulary.controls
    texts: list[str] = []
    then: list[int] = []
    answers: list[int] = []
    for conversation in conversations:
        texts.append("")
        then.append(controls.end_of_text)
        for turn in conversation:
            if turn.role == "assistant":
                answers.append(len(texts) + 2)
                texts += ["", _ANSWER_HEADER, turn.content, "\n"]
            else:
                texts += ["", "", f"{turn.role}\n{turn.content}", "\n"]
            then += [controls.im_start, NO_CONTROL, controls.im_end, NO_CONTROL]
    segments = vocabulary.encode(texts, then)
    edges = np.zeros(len(segments.values) + 1, np.int8)
    edges[segments.bounds[:-1][answers]] = 1
    edges[segments.bounds[1:][answers]] = -1
    starts = bounds_of([1 + 4 * len(conversation) for conversation in conversations])
    return Ragged(segments.values, segments.bounds[starts]), np.cumsum(edges[:-1]) > 0


@dataclass(frozen=True)
class Prompter:
    """Puts a request as a model expects it: as a user's turn after SFT, and as a document's start before."""

    vocabulary: Vocabulary
    chat: bool

    def encode(self, text: str, prefill: str = "") -> Ids:
        """`prefill` opens the answer."""
        controls = self.vocabulary.controls
        if not self.chat:
            return self.vocabulary.encode(["", text + prefill], [controls.end_of_text, NO_CONTROL]).values
        question, _ = encode_conversations(self.vocabulary, [(Turn("user", text),)])
        answer = self.vocabulary.encode(["", _ANSWER_HEADER, prefill], [controls.im_start, NO_CONTROL, NO_CONTROL])
        return np.concatenate([question.values, answer.values])

    @property
    def stop_ids(self) -> tuple[int, ...]:
        controls = self.vocabulary.controls
        return (controls.im_end if self.chat else controls.file_sep, controls.end_of_text)

    def decode(self, ids: Sequence[int]) -> str:
        """A sample's text, without the id that stopped it."""
        return self.vocabulary.decode(ids[:-1] if ids[-1] in self.stop_ids else ids)
