"""Each module asks the reference one kind of question, whose answer a check needs besides the logprobs."""
