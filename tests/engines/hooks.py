"""Finding out whether an engine tells its attention backend that a step has ended."""

import sys

import torch


def calls_after_the_last_wait(generate, *kinds):
    """The methods of these classes and their subclasses that run after `generate` has last waited for the GPU."""
    events = []
    torch.cuda.Event.synchronize = torch.cuda.Stream.synchronize = lambda self: events.append(None)

    def note(frame, event, _):
        if event == "call" and frame.f_code.co_varnames[:1] in (("self",), ("cls",)):
            owner = frame.f_locals.get(frame.f_code.co_varnames[0])
            if not set(kinds).isdisjoint((owner if frame.f_code.co_varnames[0] == "cls" else type(owner)).__mro__):
                events.append(frame.f_code.co_name)

    sys.setprofile(note)
    try:
        generate()
    finally:
        sys.setprofile(None)
    assert None in events and any(events), "the step must show both a wait and the backend's calls"
    return events[len(events) - events[::-1].index(None) :]
