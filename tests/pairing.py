def are_tool_calls_paired(messages):
    """Return whether each tool call is followed by exactly one result, as providers require."""
    pending_call_ids = []
    for message in messages:
        if message.role == "tool" and pending_call_ids[:1] == [message.tool_call_id]:
            del pending_call_ids[0]
        elif message.role == "tool" or pending_call_ids:
            return False
        else:
            pending_call_ids = [call.id for call in message.tool_calls]
    return not pending_call_ids
