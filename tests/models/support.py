from ocnn import models


class SmallUNet(models.UNet):
    def config_network(self):
        super().config_network()
        self.encoder_channel, self.encoder_blocks = [8, 8, 16], [1, 1]
        self.decoder_channel, self.decoder_blocks = [16, 8, 8], [1, 1]
        self.head_channel = 12
