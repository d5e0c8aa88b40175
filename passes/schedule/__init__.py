"""When each op runs, and where its buffers lie."""
