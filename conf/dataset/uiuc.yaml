name: uiuc
root: null
layout: leaves
protocol: halves
split_count: 20
archive:
  - url: https://web.archive.org/web/20070829035029/http://www-cvr.ai.uiuc.edu/ponce_grp/data/texture_database/T01-T05.zip
    md5: e622e4708e336d51b3bbd45503618af1
  - url: https://web.archive.org/web/20070829035029/http://www-cvr.ai.uiuc.edu/ponce_grp/data/texture_database/T06-T10.zip
    md5: 50ab35564058d3f1d05e6f5d767db5df
  - url: https://web.archive.org/web/20070829035029/http://www-cvr.ai.uiuc.edu/ponce_grp/data/texture_database/T11-T15.zip
    md5: d1c7584aeb0ab1e41c7157c60e84c3ad
  - url: https://web.archive.org/web/20070829035029/http://www-cvr.ai.uiuc.edu/ponce_grp/data/texture_database/T16-T20.zip
    md5: d527ba7d820e1eeaef49f9c07b82aa34
  - url: https://web.archive.org/web/20070829035029/http://www-cvr.ai.uiuc.edu/ponce_grp/data/texture_database/T21-T25.zip
    md5: 74a29af10123f2be70ea481e5af3ec36
