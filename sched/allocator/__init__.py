"""The one allocator: fits a request into the free resources that it is handed, or says why not."""
