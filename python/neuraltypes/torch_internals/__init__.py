"""Every use of torch's private interfaces by the checker: the C shim, version counters and Dynamo."""
