"""What an audit does differently if the prompt has images: the reference is asked by continuing the chat."""

from dataclasses import replace

from driftgate.audit.calls.session import Session
from driftgate.core.apis.request import GenerationRequest
from driftgate.core.evidence import Reason, Served, Unauditable
from driftgate.engines import ImageReader

ENOUGH_POSITIONS = 8
"""A continued chat takes the reply as text, which may tokenise differently from some position on. The reply
can be clean only if at least this many positions come before that."""


def continuing(session: Session, request: GenerationRequest) -> Session:
    """The session for a request with images. Raises if they cannot, or may not, go to the reference."""
    if not isinstance(session.engine, ImageReader):
        raise Unauditable(Reason.MULTIMODAL, "a reply after an image is audited only on a vLLM reference")
    if request.has_remote_images and session.server.remote_images == "skip":
        raise Unauditable(Reason.MULTIMODAL, "the reference would fetch an image's URL. See --remote-images")
    if request.lacks_history or request.sets("continue_final_message"):
        raise Unauditable(Reason.MULTIMODAL, "the chat cannot be continued on the reference")
    return replace(session, continuation=session.engine.continuation(session.model, request))


async def within_reach(served: Served, session: Session) -> Served:
    """Leave out the positions that a continued chat cannot ask for."""
    assert session.continuation is not None
    ids = served.token_ids
    reach = await session.continuation.reach(served.prompt_ids, ids)
    if reach < min(ENOUGH_POSITIONS, len(ids) - 1):
        raise Unauditable(Reason.CUT_SHORT, "after an image, the reply's text gave other tokens too soon")
    # A template may trim white space from the end of a text, and part of a character is no text at all.
    pieces = await session.text_tokenizer.pieces(ids[:reach])
    unaskable = {at + 1 for at, piece in enumerate(pieces) if not piece or piece[-1].isspace()}
    while reach > 1 and reach - 1 in unaskable:
        reach -= 1
    return replace(served.first(reach), unjudged=served.unjudged | unaskable)
