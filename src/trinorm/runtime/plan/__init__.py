"""Plans: how a call is recorded, routed to a back end, cached and replayed."""
