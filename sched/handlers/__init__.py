"""One function for each RPC, with its authorisation. `dispatch` has the table of them."""
