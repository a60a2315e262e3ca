"""The commands' RPCs, from their arrival to their last response.

pending     gives each RPC an id, and routes its responses back to its connection
dispatcher  checks each RPC, and gives it to the core or to a handler of the controller's
streaming   makes and sends long answers a part at a time
"""
