# Integer noise for privacy=distributed.
name: skellam
