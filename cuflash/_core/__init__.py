"""What every operation is made of: formats, views and plans. It imports nothing of cuflash's."""
