"""The building blocks: one public function, with its primitive, in each file."""
