"""Every use of torch's private interfaces by the checker: a tensor's fields, version counters and Dynamo."""
